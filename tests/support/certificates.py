from types import SimpleNamespace

import trustme


def issue(folder, name, *identities):
    """A new authority and a certificate that it signed, as the paths `ca`, `cert` and `key`."""
    authority = trustme.CA()
    issued = authority.issue_cert(*identities)
    blobs = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for kind, blob in blobs.items():
        blob.write_to_path(folder / f"{name}-{kind}.pem")
    return SimpleNamespace(**{kind: str(folder / f"{name}-{kind}.pem") for kind in blobs})
