"""What bad input raises."""


class InputError(ValueError):
    """A request, an option or a file cannot be used. The message says why."""


class ConstraintError(InputError):
    """The constraints are malformed, contradict each other or cannot be spelled."""


class ForestError(ConstraintError):
    """A forest's rules or parts are malformed."""


class LimitError(InputError):
    """A request is past one of the stated limits."""


class DeadlineError(LimitError):
    """A request's work on the host has taken longer than a server allows."""


class NoMemoryError(LimitError):
    """The device has run out of memory, so the same request may work later."""


class ModelError(InputError):
    """A model or tokenizer cannot be loaded, or cannot be run correctly."""


def bad_logits(dtype: object) -> ModelError:
    advice = " float16 overflows in some models; try bfloat16 or float32." * (str(dtype) == "torch.float16")
    return ModelError(f"the model gave NaN or infinite logits.{advice}")
