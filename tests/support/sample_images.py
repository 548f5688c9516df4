"""Natural images, icons and memes, and functions that make near-duplicate files of them."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image

from tests.support.data_builders import encode_image

COPY_FUNCTIONS = {
    "resaved": lambda image: encode_image(image, compress_level=1),
    "jpeg": lambda image: encode_image(image, "JPEG", quality=60),
    "halved": lambda image: encode_image(image.resize((image.width // 2, image.height // 2))),
    "stretched jpeg": lambda image: encode_image(image.resize((301, 277)), "JPEG", quality=85),
}


@cache
def load_natural_image():
    return Image.fromarray(load_sample_image("china.jpg"))


def make_natural_image(index):
    """Returns one of 60 distinct crops of a photograph."""
    left, top = index % 12 * 40, 140 + index // 12 * 40
    return load_natural_image().crop((left, top, left + 128, top + 96))


def make_icon(index):
    """Returns one of 30 icons that differ only in one letter or in their color."""
    image = Image.new("RGB", (96, 96), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((8, 8, 88, 88), ["white", "gold", "skyblue"][index // 10], "black", 6)
    draw.text((48, 48), "BCEFGHOPQR"[index % 10], "black", ImageFont.load_default(40), "mm")
    return image


def make_meme(index):
    image = load_natural_image().resize((320, 240))
    text = " ".join(["when", "you", "never", "cats", "monday"][index // 5**digit % 5] for digit in range(3))
    ImageDraw.Draw(image).text((160, 200), text, "white", ImageFont.load_default(24), "mm", stroke_width=1)
    return image
