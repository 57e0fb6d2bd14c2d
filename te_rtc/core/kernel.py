"""A kernel template of cuda_src, with the configuration that instantiates it."""

import re
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Feature, Gpu

_TYPE_NAME = re.compile(r"[\w<>, ]+", re.ASCII)


@dataclass(frozen=True)
class CudaType:
    """A type of cuda_src, named in a configuration.

    It is the only text in one, and operators build it from their own tables, never from an option.
    """

    cuda: str

    def __post_init__(self) -> None:
        if not _TYPE_NAME.fullmatch(self.cuda):
            raise ValueError(f"{self.cuda!r} is not the name of a type")


@dataclass(frozen=True)
class Kernel:
    """`template <class Cfg> __global__ void name(Args)` in `source`, for one `config`.

    The configuration is a frozen dataclass. A field `tile_rows=64` becomes the member `kTileRows`,
    and a field `input=bfloat16` the alias `Input`.
    """

    source: str  # relative to cuda_src
    name: str
    config: Any

    @property
    def instance(self) -> str:
        """The C++ expression that names this kernel within its translation unit."""
        return f"te::{self.name}<te::Config>"

    @property
    def label(self) -> str:
        """What a profiler shows. A kernel with many uses takes it from its configuration."""
        return getattr(self.config, "label", self.name)

    def labelled_unit(self, gpu: Gpu) -> tuple[str, str]:
        """The translation unit and the instance, with the label in the kernel's symbol."""
        unit = self.translation_unit(gpu)
        if self.label == self.name:
            return unit, self.instance
        return f"{unit}struct {self.label} : te::Config {{}};\n", f"te::{self.name}<{self.label}>"

    def translation_unit(self, gpu: Gpu) -> str:
        features = [f"#define TE_HAS_{feature.name} {int(gpu.has(feature))}" for feature in Feature]
        members = [_member(f.name, getattr(self.config, f.name)) for f in fields(self.config)]
        config = ["namespace te {", "struct Config {", *members, "};", "}"]
        return "\n".join([*features, f'#include "{self.source}"', *config, ""])


def _camel(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _member(name: str, value: object) -> str:
    match value:
        case DType() | CudaType():
            return f"  using {_camel(name)} = {value.cuda};"
        case Enum():
            literal = f"{type(value).__name__}::k{_camel(value.name)}"
        case bool():
            literal = str(value).lower()
        case int():
            literal = int.__repr__(value)  # a subclass's own could say anything
        case _:
            raise TypeError(f"{name}={value!r} has no C++ form; use a type, enum, bool or int")
    return f"  static constexpr auto k{_camel(name)} = {literal};"
