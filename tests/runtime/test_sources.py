"""Text that a user passes never becomes CUDA source."""

from contextlib import suppress
from dataclasses import dataclass

import pytest

from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.kernel import CudaType, Kernel
from tests.calls import MAKERS, arrays_in, mapped
from tests.calls.random import GROUP, random_call
from tests.tracing import abstract, kernels_of

MARK = "planted"


class Spelling:
    """Equal to a valid option, and another text wherever it is printed."""

    __str__ = __repr__ = __format__ = lambda *_: MARK


class Text(Spelling, str): ...


class Integer(Spelling, int): ...


class Number(Spelling, float): ...


def units(call, arguments):
    found = kernels_of(lambda: call(arguments), [ARCHITECTURES[90]])
    return "".join(text for kernel, gpu in found for text in kernel.labelled_unit(gpu))


def test_no_option_of_any_operator_reaches_a_translation_unit():
    accepted = 0
    for group in range(3 * len(MAKERS)):
        call = random_call(group * GROUP, widest=64)
        arguments = mapped(lambda x: abstract(x.dtype, *x.shape), call.arguments)
        for name, value in call.arguments.items():
            disguise = {str: Text, int: Integer, float: Number}.get(type(value))
            plants = [MARK, f"{value}{MARK}", *([disguise(value)] if disguise else [])]
            for plant in [] if value is None or arrays_in(value) else plants:
                text = ""
                with suppress(TypeError, ValueError):
                    text = units(call, arguments | {name: plant})
                accepted += bool(text)
                assert MARK not in text, (call.name, name)
    assert accepted > 30


def test_a_configuration_holds_no_text_but_the_names_of_types():
    @dataclass(frozen=True)
    class Config:
        option: object

    with pytest.raises(TypeError, match="has no C"):
        Kernel("a.cu", "a", Config("gelu")).translation_unit(ARCHITECTURES[90])
    with pytest.raises(ValueError, match="not the name of a type"):
        CudaType("int; }")
    assert "kOption = 3;" in Kernel("a.cu", "a", Config(Integer(3))).translation_unit(
        ARCHITECTURES[90]
    )
