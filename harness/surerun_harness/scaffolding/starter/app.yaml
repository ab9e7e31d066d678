# yaml-language-server: $schema=.schemas/definitions.json
kind: Model
name: main
# A small model that needs no key. For any OpenAI-compatible server, replace `provider` with `base_url`, and add
# `api_key_env` and `price`.
provider: local
model: HuggingFaceTB/SmolLM2-360M-Instruct
parameters: {temperature: 0}
---
kind: App
name: refunds
model: main
prompt: You refund orders by calling tools.
tools: [refund_order]
limits: {steps: 9, max_output_tokens: 200}
