"""A kernel's parameters as its cubin declares them, which is how a driver learns them."""

import struct

_SIZED_VALUE, _PARAMETER_INFO = 4, 0x17


def parameters(image, name):
    """The offset and the size of each, in order; None where there is no such kernel."""
    if (info := _sections(image).get(b".nv.info." + name)) is None:
        return None
    found, at = {}, 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute == _PARAMETER_INFO:
            ordinal, offset, flags = struct.unpack_from("<4xHHI", info, at + 4)
            found[ordinal] = offset, flags >> 18
        at += 4 + length * (form == _SIZED_VALUE)
    return [found[ordinal] for ordinal in sorted(found)]


def _sections(image):
    """Of a 64-bit ELF file, by name."""
    header = struct.unpack_from("<QQ6xHHHHH", image, 0x20)
    segments_at, sections_at, segment_size, segments, section_size, sections, names_index = header
    end = max(segments_at + segments * segment_size, sections_at + sections * section_size)
    assert end <= len(image), "the cubin is cut short"
    table = image[sections_at : sections_at + sections * section_size]
    contents = [
        (name_at, image[offset : offset + size])
        for name_at, offset, size in struct.iter_unpack("<I20xQQ24x", table)
    ]
    names = contents[names_index][1]
    return {names[at : names.index(0, at)]: content for at, content in contents}
