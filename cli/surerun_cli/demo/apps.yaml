# What `surerun demo` applies. It fills in the port of its tool server, and --model replaces the first document.
kind: Model
name: main
provider: local
model: HuggingFaceTB/SmolLM2-360M-Instruct
parameters: {temperature: 0}
---
kind: Tool
name: time_disk_write
description: Write a file to the disk and measure how long that takes.
http: {url: "http://127.0.0.1:PORT/time_disk_write"}
parameters:
  type: object
  properties: {megabytes: {type: integer}}
  required: [megabytes]
effect: write # journalled, so a crash never makes it run twice
---
kind: App
name: disk-doctor
model: main
prompt: You answer questions about this computer by calling tools.
tools: [time_disk_write]
limits: {steps: 6, max_output_tokens: 2000, deadline: 5m, attempts: 3}
---
kind: Tool
name: factorize
description: Find the prime factors of a number.
http: {url: "http://127.0.0.1:PORT/factorize"}
parameters:
  type: object
  properties: {number: {type: integer}}
  required: [number]
effect: read
---
kind: App
name: mathematician
model: main
prompt: You answer questions about numbers by calling tools.
tools: [factorize]
limits: {steps: 6, max_output_tokens: 2000, deadline: 5m, attempts: 3}
