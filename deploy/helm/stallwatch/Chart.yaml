apiVersion: v2
name: stallwatch
description: The server of stallwatch, a stall monitor for distributed training.
version: 0.1.0
appVersion: 0.1.0
