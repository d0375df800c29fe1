"""Reads recorded traffic in thinkbind's and other tools' formats, and writes thinkbind's capture format.

Theory of operation
-------------------
`sources` lists the files, and `containers` unpacks each into streams of bytes. The first module in `formats` that
accepts the start of a stream splits it into `records`. `flows.FlowProducer` selects the records that are Messages
traffic, decodes them with the codecs in `protocol.dialects`, and passes each to an interceptor as a `Flow`. Bytes are
released once they are digested, so memory use depends on the number of blocks and not on the file size.

`reader.CaptureReader` runs these steps and accounts for every file. Input that no step can read is searched by
`detection`: it is a problem if it holds Messages traffic, and is listed as skipped otherwise.
"""

from thinkbind.captures.options import ReaderOptions

__all__ = ["ReaderOptions"]
