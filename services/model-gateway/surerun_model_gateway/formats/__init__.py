"""The public wire formats, translated through one canonical form. Nothing here does I/O.

The canonical request is a chat completion request, which is also what runs store. `from_messages` and
`from_responses` read into it, and `to_messages` writes from it. The canonical answer is a sequence of `Piece`s, which
the providers' decoders give and the `Writer`s of `chat`, `messages` and `responses` turn into a client's format.
"""
