"""A model that Triton servers run."""

from router.api.kserve.own import OwnModel as ServerModel

__all__ = ["ServerModel"]
