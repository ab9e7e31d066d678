"""Prepares a model in a process of its own, so that the gateway can stop it and gets its memory back."""

import sys

from surerun_kernel.errors import SurerunError
from surerun_model_gateway.providers.local.supplies import prepare

if __name__ == "__main__":
    try:
        prepare(*sys.argv[1:])
    except SurerunError as error:
        print(error)
        sys.exit(1)
