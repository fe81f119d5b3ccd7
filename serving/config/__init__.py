"""The YAML file that describes the models, read and checked. Every complaint names its line."""

from ckptscope.serving.config.loading import load
from ckptscope.serving.config.placeholders import PID, PORT
from ckptscope.serving.config.schema import json_schema
from ckptscope.serving.config.settings import ADMIN_KEY_VARIABLE, KEY_VARIABLE, Config, Model
from ckptscope.serving.config.values import Replicas, parse_address

__all__ = [
    "ADMIN_KEY_VARIABLE",
    "KEY_VARIABLE",
    "PID",
    "PORT",
    "Config",
    "Model",
    "Replicas",
    "json_schema",
    "load",
    "parse_address",
]
