// The book on a narrow screen: what is cut off says so, figures can be enlarged, and the drawers close.
addEventListener("DOMContentLoaded", async () => {
  const SMALLEST_FORMULA = 0.78; // of its usual size. One that would have to be smaller scrolls.
  const ENLARGED = 0.75; // of a figure's pixels, at which its labels are about the size of the text
  const article = document.querySelector("article.bd-article");

  for (const drawer of document.querySelectorAll("dialog[id$=sidebar-modal]"))
    drawer.addEventListener("click", (event) => event.target.closest("a[href]") && drawer.close());
  if (!article) return;

  for (const image of article.querySelectorAll("img:not(a img, .tq-schematic img)")) {
    const frame = Object.assign(document.createElement("span"), { className: "figure-frame" });
    const button = Object.assign(document.createElement("button"), { className: "enlarge", textContent: "Enlarge" });
    image.replaceWith(frame, button);
    frame.append(image);
    const toggle = (x) => {
      const enlarged = frame.classList.toggle("enlarged");
      frame.style.setProperty("--enlarged", `${Math.max(ENLARGED * image.naturalWidth, 2 * frame.clientWidth)}px`);
      frame.scrollLeft = x * frame.scrollWidth - frame.clientWidth / 2;
      button.textContent = enlarged ? "Fit to the page" : "Enlarge";
    };
    button.addEventListener("click", () => toggle(0));
    image.addEventListener("click", (event) => button.offsetWidth && toggle(event.offsetX / image.width));
  }

  await new Promise((loaded) => addEventListener("load", loaded));
  await window.MathJax?.startup?.promise;
  await document.fonts.ready;

  const markEdges = (box) => {
    const hidden = getComputedStyle(box).overflowX === "visible" ? 0 : box.scrollWidth - box.clientWidth;
    box.classList.toggle("scrolls", hidden > 2);
    box.classList.toggle("more-left", hidden > 2 && box.scrollLeft > 2);
    box.classList.toggle("more-right", hidden - box.scrollLeft > 2);
  };
  // Every box is measured before any is changed, so the page is laid out three times and not once a formula.
  const update = (boxes) => {
    // The mark itself can make a line fit that only just overflows, so each box is measured without it.
    for (const box of boxes) box.classList.remove("scrolls");
    const formulas = boxes.filter((box) => box.matches("div.math"));
    for (const box of formulas) box.style.fontSize = "";
    const fits = formulas.map((box) => box.clientWidth / box.scrollWidth);
    formulas.forEach((box, index) => {
      if (fits[index] < 1) box.style.fontSize = `${Math.max(0.98 * fits[index], SMALLEST_FORMULA)}em`;
    });
    boxes.forEach(markEdges);
  };
  const boxes = article.querySelectorAll(
    "div.math, p:has(.math), pre, .pst-scrollable-table-container, .cell_output .output, .figure-frame",
  );
  const observer = new ResizeObserver((entries) => requestAnimationFrame(() => update(entries.map((x) => x.target))));
  for (const box of boxes) {
    observer.observe(box);
    box.addEventListener("scroll", () => markEdges(box), { passive: true });
  }
});
