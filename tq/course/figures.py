"""Showing a figure with its alt text and caption, alike in Jupyter, Colab and the built book."""

from base64 import b64encode
from io import BytesIO

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

EXACT_COLOURS = 48  # the commonest, which stay as drawn


def rasterise(figure: Figure) -> PIL.Image.Image:
    """The figure in 256 colours, which takes about a third of the bytes of full colour."""
    tiff = BytesIO()  # uncompressed, since it is read straight back
    figure.savefig(tiff, format="tiff")
    full = PIL.Image.open(tiff).convert("RGB")
    rough = full.quantize(256 - EXACT_COLOURS, method=PIL.Image.Quantize.FASTOCTREE)
    indices, palette = np.array(rough), np.zeros((256, 3), dtype=np.uint8)
    palette[: 256 - EXACT_COLOURS].flat[:] = rough.getpalette() or []
    # The octree merges near colours, and would lose a pale band in the white around it.
    pixels = np.asarray(full.convert("RGBX")).view(np.uint32)[..., 0]
    colours, counts = np.unique(pixels, return_counts=True)
    for index, colour in enumerate(colours[counts.argsort()[-EXACT_COLOURS:]], start=256 - EXACT_COLOURS):
        indices[pixels == colour], palette[index] = index, list(colour.tobytes()[:3])
    picture = PIL.Image.fromarray(indices)
    picture.putpalette(palette.tobytes())
    return picture


def as_png(picture: PIL.Image.Image) -> bytes:
    png = BytesIO()
    picture.save(png, format="png")
    return png.getvalue()


def base64_png(picture: PIL.Image.Image) -> str:
    return b64encode(as_png(picture)).decode()


def show(figure: Figure, *, alt: str, caption: str) -> None:
    """Display and close a figure. `alt` says what is drawn, and `caption` (Markdown) what to see in it."""
    png = as_png(rasterise(figure))
    plt.close(figure)
    # Colab has IPython 7, whose `Image` takes no `alt` but passes on its metadata.
    display(Image(png, metadata={"alt": alt}), Markdown(f"> {caption}"))


def show_html(html: str, png: str, *, alt: str, caption: str) -> None:
    """Display a figure made of HTML. A viewer that shows no HTML gets `png`, which is in base64."""
    bundle = {"text/html": html, "image/png": png, "text/plain": alt}
    display(bundle, raw=True, metadata={"image/png": {"alt": alt}})
    display(Markdown(f"> {caption}"))
