"""A certificate authority for one test run, and a certificate from it for this machine."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Certificates(NamedTuple):
    """The paths of three files. The last two have the names that MinIO looks for."""

    authority: str
    public: str
    private: str

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.public, self.private)
        return context


def issue(folder, host="127.0.0.1"):
    """Like many a company's, the authority lacks extensions that `VERIFY_X509_STRICT` demands."""
    paths = [Path(folder, name) for name in ("authority.pem", "public.crt", "private.key")]
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def signed(name, subject_key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("authority", name))
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            subject_key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(_PEM)

    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    paths[0].write_bytes(signed("authority", authority_key, x509.BasicConstraints(True, None)))
    paths[1].write_bytes(signed(host, key, address))
    paths[2].write_bytes(
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return Certificates(*map(str, paths))
