"""The errors that mpkc raises. Each message names the cause and, where there is one, the remedy."""


class MpkcError(Exception):
    """The base of all of them."""


class InputError(MpkcError, ValueError):
    """An option, tensor or request is not valid."""


class ModelFileError(MpkcError):
    """The model to compile is missing or damaged."""


class UnsupportedError(MpkcError):
    """The model is valid, and mpkc can't compile it."""


class BuildError(MpkcError):
    """The output folder can't be written, or the C++ compiler is missing or failed."""


class ArtifactError(MpkcError):
    """A file of a compiled model is missing, damaged or from another build."""


class DeviceError(MpkcError):
    """There is no GPU, it doesn't fit the plan, or it failed."""


class DeadlineError(DeviceError):
    """A wait in the kernel timed out. The model stays usable."""


class RankError(DeviceError):
    """A rank of a split model has failed, gone or never come. The model is of no more use."""


class NotFiniteError(MpkcError):
    """The logits hold NaN or infinity."""


class InternalError(MpkcError):
    """A fault in mpkc itself."""


class FallbackWarning(UserWarning):
    """A graph of torch.compile runs in PyTorch, not in a kernel of mpkc."""


def for_status(status: int) -> type[MpkcError]:
    """The class of an `mpkc_status` of the C API."""
    classes: dict[int, type[MpkcError]] = {
        1: InputError,
        2: ArtifactError,
        3: DeviceError,
        4: DeviceError,
        5: DeviceError,
        6: DeadlineError,
        7: NotFiniteError,
        8: BuildError,
        11: RankError,
    }
    return classes.get(status, InternalError)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
