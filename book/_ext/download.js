// Make every link to a page's source, or to a lab, save its file and not show it. A zip needs no help.
document.addEventListener("click", event => {
  const link = event.target.closest("a.lab-download, a.btn-download-source-button");
  if (!link) return;
  link.download = "";
  if (location.protocol !== "file:") return;

  // On a page opened from disk, browsers ignore `download` and refuse `fetch`. They do load scripts, so each
  // file has a script beside it that hands over its text.
  event.preventDefault();
  const script = document.createElement("script");
  script.src = `${link.href}.js`;
  script.onload = () => {
    const save = document.createElement("a");
    save.href = URL.createObjectURL(new Blob([script.fileText], {type: "application/octet-stream"}));
    save.download = decodeURIComponent(link.pathname.split("/").pop());
    save.click();
    script.remove();
  };
  script.onerror = () => location.assign(link.href);
  document.head.append(script);
});
