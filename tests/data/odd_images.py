"""Image files as cameras, editors and broken downloads leave them."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, PngImagePlugin

from tests.data.samples import noise

HEIGHT, WIDTH = 40, 48
COLOUR = Image.fromarray(noise(HEIGHT, WIDTH, 3))
ALPHA = Image.fromarray(noise(HEIGHT, WIDTH, 4))
GRAY = COLOUR.convert("L")
# Strong colours, like subsampled ones, depend on the libjpeg that Caffe was built with.
PALE = Image.blend(GRAY.convert("RGB"), COLOUR, 0.2)
DEEP = noise(HEIGHT, WIDTH, 6).view(">u2")
XMP = b'http://ns.adobe.com/xap/1.0/\0<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="3"/>'
# Caffe refuses 16 bits unless it is told to reduce them. Whether a BMP's fourth byte is alpha varies with OpenCV.
NOT_AS_STORED = {
    "deep.png",
    "deep_gray.png",
    "deep_gray.tif",
    "max1000.pgm",
    "max65535.pgm",
    "max4095.ppm",
    "alpha.bmp",
}


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg(image=PALE, **options):
    return saved(image, "JPEG", subsampling=0, **options)


def with_segments(*payloads):
    segments = [b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload for payload in payloads]
    return b"".join([b"\xff\xd8", *segments, jpeg()[2:]])


def exif(*tags, order="<"):
    """Each tag is its number, type, count and four bytes of value."""
    head = b"Exif\0\0" + (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(tags))
    return head + b"".join(struct.pack(order + "HHI4s", *tag) for tag in tags) + bytes(4)


def orientation(value):
    return (0x112, 3, 1, bytes([value]))


def png_chunk(kind, data, damaged=False):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data) ^ damaged)


def png_with(chunk, place=33):
    plain = saved(COLOUR, "PNG")
    return plain[:place] + chunk + plain[place:]


def deep_png():
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in DEEP))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def netpbm(kind, maxval, channels):
    values = (DEEP[..., :channels] % np.uint32(maxval + 1)).astype(">u2" if maxval > 255 else "u1")
    body = values.tobytes() if kind >= 5 else " ".join(map(str, values.ravel())).encode() + b"\n"
    return f"P{kind}\n# a comment\n{WIDTH} {HEIGHT}\n{maxval}\n".encode() + body


def cut_jpegs():
    return {
        "cut.jpg": jpeg()[:-500],
        "cut_gray.jpg": jpeg(GRAY)[:-300],
        "cut_restarts.jpg": jpeg(restart_marker_rows=1)[:-500],
        "cut_thumbnail.jpg": with_segments(exif() + jpeg(GRAY))[:-500],
        "cut_progressive.jpg": jpeg(progressive=True)[:-200],
        "no_end.jpg": jpeg()[:-2],
    }


def whole_images():
    gamma, srgb = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 55000))
    srgb.add(b"sRGB", b"\0")
    inks = Image.frombytes("CMYK", ALPHA.size, ALPHA.tobytes())
    deep_gray = Image.fromarray(DEEP[..., 0].astype(np.uint16))
    turned = exif(orientation(6))
    return {
        "colour.jpg": jpeg(),
        "gray.jpg": jpeg(GRAY),
        "progressive.jpg": jpeg(progressive=True),
        "inks.jpg": jpeg(inks),
        "trailer.jpg": jpeg() + b"video\xff\xda\0\0",
        "padded.jpg": jpeg()[:-2] + bytes(9) + b"\xff\xd9",
        **{f"turned{value}.jpg": with_segments(exif(orientation(value))) for value in range(10)},
        "big_endian.jpg": with_segments(exif((0x112, 3, 1, b"\0\6"), order=">")),
        "long_orientation.jpg": with_segments(exif((0x112, 4, 1, b"\6"))),
        "text_orientation.jpg": with_segments(exif((0x112, 2, 2, b"6"))),
        "mistyped_tag.jpg": with_segments(exif((0x10F, 2, 99, b"\xff\xff"), orientation(3))),
        "cut_exif.jpg": with_segments(turned[:18]),
        "xmp.jpg": with_segments(XMP),
        "exif_then_xmp.jpg": with_segments(turned, XMP),
        "xmp_then_exif.jpg": with_segments(XMP, turned),
        "colour.png": saved(COLOUR, "PNG"),
        "gamma.png": saved(COLOUR, "PNG", pnginfo=gamma),
        "srgb.png": saved(COLOUR, "PNG", pnginfo=srgb),
        "gray.png": saved(GRAY, "PNG"),
        "bits.png": saved(COLOUR.convert("1"), "PNG"),
        "palette.png": saved(COLOUR.convert("P"), "PNG"),
        "small_palette.png": saved(COLOUR.quantize(4), "PNG"),
        "clear_palette.png": saved(COLOUR.convert("P"), "PNG", transparency=3),
        "clear_gray.png": saved(GRAY, "PNG", transparency=3),
        "clear_colour.png": saved(COLOUR, "PNG", transparency=(1, 2, 3)),
        "alpha.png": saved(ALPHA, "PNG"),
        "gray_alpha.png": saved(ALPHA.convert("LA"), "PNG"),
        "deep_gray.png": saved(deep_gray, "PNG"),
        "deep.png": deep_png(),
        "turned.png": saved(COLOUR, "PNG", exif=turned),
        "text_checksum.png": png_with(png_chunk(b"tEXt", b"Title\0x", damaged=True)),
        "late_text_checksum.png": png_with(png_chunk(b"tEXt", b"Title\0x", damaged=True), -12),
        "text_not_deflated.png": png_with(png_chunk(b"zTXt", b"Title\0\0junk")),
        "long_text.png": png_with(png_chunk(b"zTXt", b"Title\0\0" + zlib.compress(bytes(2 << 20)))),
        "bad_profile.png": png_with(png_chunk(b"iCCP", b"icc\0\0junk")),
        "png_named.jpg": saved(COLOUR, "PNG"),
        **{f"max{maxval}.pgm": netpbm(5, maxval, 1) for maxval in (1, 20, 255, 1000, 65535)},
        **{f"max{maxval}.ppm": netpbm(6, maxval, 3) for maxval in (100, 255, 4095)},
        "text.pgm": netpbm(2, 20, 1),
        "text.ppm": netpbm(3, 255, 3),
        "bits.pbm": saved(COLOUR.convert("1"), "PPM"),
        "colour.tif": saved(COLOUR, "TIFF", compression="tiff_lzw"),
        "alpha.tif": saved(ALPHA, "TIFF"),
        "gray_alpha.tif": saved(ALPHA.convert("LA"), "TIFF"),
        "palette.tif": saved(COLOUR.convert("P"), "TIFF"),
        "bits.tif": saved(COLOUR.convert("1"), "TIFF", compression="group4"),
        "inks.tif": saved(inks, "TIFF"),
        "deep_gray.tif": saved(deep_gray, "TIFF"),
        "flipped.tif": saved(COLOUR, "TIFF", tiffinfo={0x112: 3}),
        "turned.tif": saved(COLOUR, "TIFF", tiffinfo={0x112: 6}),
        "colour.bmp": saved(COLOUR, "BMP"),
        "alpha.bmp": saved(ALPHA, "BMP"),
        "palette.bmp": saved(COLOUR.convert("P"), "BMP"),
        "gray.bmp": saved(GRAY, "BMP"),
        "bits.bmp": saved(COLOUR.convert("1"), "BMP"),
        "lossy.webp": saved(COLOUR, "WEBP"),
        "alpha.webp": saved(ALPHA, "WEBP", lossless=True),
        "turned.webp": saved(COLOUR, "WEBP", exif=turned),
    }
