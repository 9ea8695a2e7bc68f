"""The ARM cores that a target can specify, and the devices whose published latencies calibrate their speed."""

from dataclasses import dataclass

from mobilefit.export.lowering import KernelFamily


@dataclass(frozen=True)
class ArmCore:
    family: KernelFamily
    simd_pipes: int
    """The number of 128-bit vector multiplications that the core can issue per cycle."""
    int8_reference: str
    """The published device with the most similar core. Its instructions per cycle per pipe are assumed for this one."""
    float32_reference: str
    part_numbers: tuple[int, ...]
    """`CPU part` in /proc/cpuinfo, Qualcomm's derivatives included, from the cpuinfo library's src/arm/uarch.c."""


ARM_CORES = {
    "cortex-a53": ArmCore("armv8", 1, "rpi3", "rpi3", (0xD03, 0x801)),
    "cortex-a57": ArmCore("armv8", 1, "rpi4_arm64", "rpi4_arm64", (0xD07,)),
    "cortex-a72": ArmCore("armv8", 1, "rpi4_arm64", "rpi4_arm64", (0xD08,)),
    "cortex-a73": ArmCore("armv8", 1, "pixel2", "pixel2", (0xD09, 0x800)),
    # The dot product extension is optional in this core, and the Snapdragon 845 does not expose it.
    "cortex-a75": ArmCore("armv8", 1, "pixel3", "pixel3", (0xD0A, 0x802)),
    "kryo": ArmCore("armv8", 1, "pixel1", "pixel1", (0x201, 0x205, 0x211)),
    "cortex-a55": ArmCore("dotprod", 1, "rpi3", "pixel4_little", (0xD05, 0x803, 0x805)),
    "cortex-a76": ArmCore("dotprod", 2, "pixel6", "pixel4", (0xD0B, 0x804)),
    "cortex-a77": ArmCore("dotprod", 2, "pixel6", "pixel4", (0xD0D,)),
    "cortex-a78": ArmCore("dotprod", 2, "pixel6", "pixel4", (0xD41, 0xD4B)),
    "cortex-x1": ArmCore("dotprod", 4, "pixel6", "pixel9", (0xD44,)),
    "cortex-a510": ArmCore("i8mm", 1, "rpi3", "pixel4_little", (0xD46,)),
    "cortex-a520": ArmCore("i8mm", 1, "rpi3", "pixel4_little", (0xD80,)),
    "cortex-a710": ArmCore("i8mm", 2, "galaxy-s23", "pixel4", (0xD47,)),
    "cortex-a715": ArmCore("i8mm", 2, "galaxy-s23", "pixel4", (0xD4D,)),
    "cortex-a720": ArmCore("i8mm", 2, "galaxy-s23", "pixel4", (0xD81,)),
    "cortex-a725": ArmCore("i8mm", 2, "galaxy-s23", "pixel4", (0xD87,)),
    "cortex-x2": ArmCore("i8mm", 4, "galaxy-s23", "pixel9", (0xD48,)),
    "cortex-x3": ArmCore("i8mm", 4, "galaxy-s23", "pixel9", (0xD4E,)),
    "cortex-x4": ArmCore("i8mm", 4, "galaxy-s23", "pixel9", (0xD82,)),
    "cortex-x925": ArmCore("i8mm", 6, "galaxy-s23", "pixel9", (0xD85,)),
    "oryon": ArmCore("i8mm", 4, "galaxy-s23", "galaxy-s25", (0x001, 0x002)),
}


@dataclass(frozen=True)
class PublishedDevice:
    description: str
    core: str
    clock_ghz: float


PUBLISHED_DEVICES = {
    "pixel1": PublishedDevice("Pixel 1", "kryo", 2.15),
    "pixel2": PublishedDevice("Pixel 2", "cortex-a73", 2.35),
    "pixel3": PublishedDevice("Pixel 3", "cortex-a75", 2.5),
    "pixel4": PublishedDevice("Pixel 4", "cortex-a76", 2.84),
    "pixel4_little": PublishedDevice("Pixel 4's little core", "cortex-a55", 1.78),
    "pixel6": PublishedDevice("Pixel 6", "cortex-x1", 2.8),
    "pixel9": PublishedDevice("Pixel 9 Pro", "cortex-x4", 3.1),
    "galaxy-s23": PublishedDevice("Galaxy S23", "cortex-x3", 3.36),
    "galaxy-s25": PublishedDevice("Galaxy S25 Ultra", "oryon", 4.47),
    "galaxy-a03s": PublishedDevice("Galaxy A03s", "cortex-a53", 2.3),
    "rpi3": PublishedDevice("Raspberry Pi 3+", "cortex-a53", 1.4),
    "rpi4_arm64": PublishedDevice("Raspberry Pi 4", "cortex-a72", 1.5),
}
"""The valid values of a target's `published` setting."""
