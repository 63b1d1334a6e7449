"""From a caller's model to the family that runs it."""

from typing import Any

from .devices import choose_backend
from .families import FAMILIES, Family, Tuning, check_model, unwrap
from .families.causal import Causal
from .trial import check_logits


def adapt(model: Any, backend: str, tuning: Tuning | None = None) -> tuple[Family, str]:
    """Also the back end that ``backend`` comes to on the model's device."""
    model, tuning = unwrap(model), tuning or Tuning()
    check_model(model, tuning.unlisted)
    backend = choose_backend(backend, model.device, model.dtype)
    family = _family(model, tuning._replace(native=backend == "native"))
    family.native_pass()  # which checks it
    return family, backend


def _family(model: Any, tuning: Tuning) -> Family:
    if model.config.model_type in FAMILIES:
        return FAMILIES[model.config.model_type](model, tuning)
    check_logits(plain := Causal(model, Tuning(native=tuning.native)))
    family = Causal(model, tuning) if tuning.compile or tuning.quantize else plain
    family.checked_length = plain.checked_length
    return family
