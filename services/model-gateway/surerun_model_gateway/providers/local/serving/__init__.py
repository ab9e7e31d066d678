"""Replicas under Ray Serve.

A gateway never imports Ray. It takes a `lease` from the `host`, a process that the gateways of one machine share and
that ends with the last of them. The host starts or joins a Ray `cluster`, where each `replica` runs one engine.
"""
