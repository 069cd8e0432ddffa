"""Reading a page's data without a browser."""

import base64
import gzip
import json
import re


def parts_of(text):
    found = re.findall(r'id="data-([\w-]+)">([^<]*)<', text)
    return {name: json.loads(gzip.decompress(base64.b64decode(packed))) for name, packed in found}


def line_of(index, place):
    """Its text, and whether the work is that line's gradient."""
    return index["lines"][index["places"][place]["lines"][0]]["text"], index["places"][place]["isGradient"]
