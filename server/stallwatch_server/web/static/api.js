// Requests to the server. Paths are relative, so that a proxy may serve it under a prefix.

import { forgetToken, tokensFor } from "./tokens.js";

const TIMEOUT_MS = 30_000;
const DENIED = [401, 403, 404];

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function send(method, path, token) {
  const response = await fetch(`api/v1/${path}`, {
    method,
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.detail ?? `the server answered ${response.status}`);
}

export async function request(path, { job, method = "GET" } = {}) {
  const tokens = tokensFor(job);
  let refusal;
  for (const token of tokens.length ? tokens : [null]) {
    try {
      return await send(method, path, token);
    } catch (error) {
      if (!DENIED.includes(error.status)) throw error;
      if (error.status === 401 && token) forgetToken(token);
      refusal = error;
    }
  }
  throw refusal;
}
