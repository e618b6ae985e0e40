"""Encrypts every payload with AES-GCM, in the same format as `encryption.ts`."""

import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

import papayya

ENCODING = b"binary/encrypted"
NONCE_BYTES = 12


class Encryption(PayloadCodec):
    def __init__(self, key: bytes) -> None:
        self.cipher = AESGCM(key)

    async def encode(self, payloads):
        return [self.seal(each) for each in payloads]

    async def decode(self, payloads):
        return [self.open(each) if each.metadata.get("encoding") == ENCODING else each for each in payloads]

    def seal(self, payload: Payload) -> Payload:
        nonce = os.urandom(NONCE_BYTES)
        data = nonce + self.cipher.encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCODING}, data=data)

    def open(self, payload: Payload) -> Payload:
        nonce, sealed = payload.data[:NONCE_BYTES], payload.data[NONCE_BYTES:]
        return Payload.FromString(self.cipher.decrypt(nonce, sealed, None))


converter = DataConverter(payload_codec=Encryption(bytes.fromhex(os.environ["PAYLOAD_KEY"])))
papayya.configure(data_converter=converter)
