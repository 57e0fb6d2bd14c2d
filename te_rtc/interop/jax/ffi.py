"""XLA's foreign function interface through ctypes, so that a handler needs no compiler.

The structs are the leading fields of those in xla/ffi/api/c_api.h, which jaxlib ships, and
tests/interop/test_jax_ffi.py compares them with it.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

_API_VERSION = 0, 3  # that of JAX 0.10
_METADATA_EXTENSION = 1
_COMMAND_BUFFER_COMPATIBLE = 1
_STRING_ATTRIBUTE = 4
_UNKNOWN_ERROR = 2

_Function = CFUNCTYPE(c_void_p, c_void_p)  # from a struct of arguments, to an error or null
_SIZED = ("struct_size", c_size_t), ("extension_start", c_void_p)


class Api_Version(ctypes.Structure):
    _fields_ = (*_SIZED, ("major_version", c_int), ("minor_version", c_int))


class Api(ctypes.Structure):
    _fields_ = (
        *_SIZED,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", _Function),
        ("_unused", c_void_p * 3),
        ("XLA_FFI_Stream_Get", _Function),
        ("_also_unused", c_void_p * 12),
        ("XLA_FFI_DeviceOrdinal_Get", _Function),
    )


class Error_Create_Args(ctypes.Structure):
    _fields_ = (*_SIZED, ("message", c_char_p), ("errc", c_int))


class Stream_Get_Args(ctypes.Structure):
    _fields_ = (*_SIZED, ("ctx", c_void_p), ("stream", c_size_t))


class DeviceOrdinal_Get_Args(ctypes.Structure):
    _fields_ = (*_SIZED, ("ctx", c_void_p), ("device_ordinal", c_int32))


class Metadata(ctypes.Structure):
    _fields_ = ("struct_size", c_size_t), ("api_version", Api_Version), ("traits", ctypes.c_uint32)


class Metadata_Extension(ctypes.Structure):
    """Every extension begins with the first three fields, so any one's type can be read here."""

    _fields_ = (
        ("_struct_size", c_size_t),
        ("_type", c_int),
        ("_next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


class Buffer(ctypes.Structure):
    _fields_ = (*_SIZED, ("dtype", c_int), ("data", c_size_t))


class ByteSpan(ctypes.Structure):
    _fields_ = ("ptr", c_void_p), ("len", c_size_t)


_LIST = (*_SIZED, ("size", c_int64), ("types", POINTER(c_int)))


class Args(ctypes.Structure):
    _fields_ = (*_LIST, ("args", POINTER(POINTER(Buffer))))


class Rets(ctypes.Structure):
    _fields_ = (*_LIST, ("rets", POINTER(POINTER(Buffer))))


class Attrs(ctypes.Structure):
    _fields_ = (*_LIST, ("names", c_void_p), ("attrs", POINTER(POINTER(ByteSpan))))


class _Refused(Exception):
    """Carries an error of XLA's own back to it."""


class CallFrame(ctypes.Structure):
    """One execution of a custom call. Valid only until the handler returns."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("extension_start", POINTER(Metadata_Extension)),
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )

    def attribute(self) -> bytes:
        attrs = self.attrs
        if attrs.size != 1 or attrs.types[0] != _STRING_ATTRIBUTE:
            raise ValueError("this custom call takes one attribute, which is a string")
        span = attrs.attrs[0].contents
        return ctypes.string_at(span.ptr, span.len)

    def addresses(self) -> list[int]:
        """The addresses of the operands, and then those of the results."""
        args, rets = self.args, self.rets
        return [each.contents.data for each in args.args[: args.size] + rets.rets[: rets.size]]

    def stream(self) -> int:
        return int(self._ask(self.api.contents.XLA_FFI_Stream_Get, Stream_Get_Args).stream)

    def ordinal(self) -> int:
        function = self.api.contents.XLA_FFI_DeviceOrdinal_Get
        return int(self._ask(function, DeviceOrdinal_Get_Args).device_ordinal)

    def _ask(self, function: Any, struct: Any) -> Any:
        args = struct(ctypes.sizeof(struct), None, self.ctx)
        if error := function(ctypes.byref(args)):
            raise _Refused(error)
        return args

    def _error(self, message: str) -> Any:
        text = message.encode(errors="replace")
        args = Error_Create_Args(ctypes.sizeof(Error_Create_Args), None, text, _UNKNOWN_ERROR)
        return self.api.contents.XLA_FFI_Error_Create(ctypes.byref(args))


def register(target: str, platform: str, **stages: Callable[[CallFrame], None]) -> None:
    """`execute` runs the call, and any `instantiate` runs when a program with it is loaded.

    XLA may call `execute` under stream capture, and replay the result until an address changes.
    """
    jax.ffi.register_ffi_target(target, {name: _capsule(f) for name, f in stages.items()}, platform)


def _capsule(stage: Callable[[CallFrame], None]) -> Any:
    """Wraps `stage` as a C handler. Any exception that it raises becomes an XLA error."""

    def handle(address: int) -> Any:
        frame = CallFrame.from_address(address)
        try:
            extension = frame.extension_start
            if extension and extension.contents._type == _METADATA_EXTENSION:
                _describe(extension.contents.metadata.contents)
            else:
                stage(frame)
        except _Refused as refusal:
            return refusal.args[0]
        except BaseException as error:  # ctypes would print it, and return an undefined value
            return frame._error(f"{type(error).__name__}: {error}")
        return None

    handler = _Function(handle)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # XLA never lets go of its address
    return jax.ffi.pycapsule(handler)


def _describe(metadata: Metadata) -> None:
    """Answers XLA's query at registration, which is the only way to give the CUDA plugin a
    handler's traits."""
    metadata.api_version.major_version, metadata.api_version.minor_version = _API_VERSION
    metadata.traits = _COMMAND_BUFFER_COMPATIBLE
