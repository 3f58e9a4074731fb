"""Our operators as torch knows them: their schemas, derivatives and rules for `vmap`."""

from flash_ext._ops import attention_vmap  # noqa: F401  (it registers itself)
