"""Whether the environment has credentials for a cloud.

Without any, obstore would ask the cloud's metadata address, wherever this machine is.
"""

import os

from ckptscope.checkpoint.errors import NotAllowed

OF_THE_MACHINE = "CKPTSCOPE_MACHINE_CREDENTIALS"
# Any one of a scheme's sets of variables is enough. The first is the usual one.
_SETS = {
    "s3": [
        "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY",
        "AWS_WEB_IDENTITY_TOKEN_FILE AWS_ROLE_ARN",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ],
    "gs": [
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT_PATH",
        "GOOGLE_SERVICE_ACCOUNT_KEY",
    ],
    "az": [
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_ACCESS_KEY",
        "AZURE_STORAGE_SAS_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_STORAGE_TOKEN",
        "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_CLIENT_SECRET",
        "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_FEDERATED_TOKEN_FILE",
    ],
}
SCHEMES = (*_SETS,)


def check(scheme: str) -> None:
    sets = [each.split() for each in _SETS[scheme]]
    if os.environ.get(OF_THE_MACHINE) != "1" and not any(all(map(os.getenv, s)) for s in sets):
        raise NotAllowed(
            f"There are no credentials for {scheme}://. Set {' and '.join(sets[0])}, or set "
            f"{OF_THE_MACHINE}=1 to use the role of this cloud machine.",
        )


def variables(url: str) -> set[str]:
    """Return the names of those that may hold the credentials for that remote."""
    sets = _SETS.get(scheme := url.partition(":")[0], [])
    more = ["AWS_SESSION_TOKEN"] * (scheme == "s3")
    return {name for each in sets for name in each.split()} | {*more}
