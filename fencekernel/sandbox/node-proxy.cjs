// Sends fetch() through the proxy. Node before 22.21 has no setting for that.
"use strict";
const nativeFetch = globalThis.fetch;
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

function connect({ hostname, protocol, port, servername }, done) {
  const host = hostname.replace(/^\[|\]$/g, "");
  const secure = protocol === "https:";
  port = Number(port) || (secure ? 443 : 80);
  const net = require("net");
  const use = (socket) => {
    if (!secure) return done(null, socket);
    const name = servername || (net.isIP(host) ? undefined : host);
    const tls = require("tls").connect({ socket, host, servername: name, ALPNProtocols: ["http/1.1"] });
    tls.once("error", done).once("secureConnect", () => done(null, tls.off("error", done)));
  };
  if ((process.env.no_proxy || "").split(",").includes(host)) {
    const socket = net.connect(port, host, () => use(socket.off("error", done))).once("error", done);
    return;
  }
  const proxy = new URL(process.env.https_proxy);
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  require("http")
    .request({ host: proxy.hostname, port: proxy.port, method: "CONNECT", path, headers: { host: path } })
    .once("error", done)
    .once("connect", (answer, socket) => {
      if (answer.statusCode === 200) return use(socket);
      socket.destroy();
      done(new Error(`the proxy answered ${answer.statusCode} ${answer.statusMessage} for ${path}`));
    })
    .end();
}

if (nativeFetch && process.env.https_proxy && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  let isReady = false;
  globalThis.fetch = function fetch(...given) {
    if (!isReady) {
      isReady = true;
      // This loads node's own client, whose class is not exported. A dispatcher that the program chose stays.
      new Response();
      const Agent = globalThis[DISPATCHER]?.constructor;
      if (Agent?.name === "Agent") globalThis[DISPATCHER] = new Agent({ connect });
    }
    return nativeFetch(...given);
  };
}
