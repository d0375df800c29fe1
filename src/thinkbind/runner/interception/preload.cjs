// Node loads this module through NODE_OPTIONS. Many Node clients ignore proxy variables, so it sends their TLS
// connections for the intercepted hosts to thinkbind's TLS port. thinkbind appends the call of redirectConnections.
"use strict";

function redirectConnections({ tlsPort, patterns }) {
  const { isIP } = require("net");
  const tls = require("tls");
  const expressions = patterns.map((pattern) => new RegExp(`^(?:${pattern})$`, "i"));
  const originalConnect = tls.connect;

  // The signatures are (options, callback?) and (port, host?, options?, callback?).
  tls.connect = function connect(...args) {
    const options = { ...args.find((argument) => argument && typeof argument === "object") };
    if (typeof args[0] !== "object") {
      options.port = options.port || args[0];
      options.host = options.host || args.slice(1).find((argument) => typeof argument === "string");
    }
    const host = String(options.host).replace(/\.$/, "");
    const isIntercepted = expressions.some((expression) => expression.test(`${host}:${options.port}`));
    const isGrpc = host.endsWith(".googleapis.com") && String(options.ALPNProtocols) === "h2";
    // An IP address cannot be sent in SNI.
    if (!isIntercepted || isGrpc || isIP(host) || options.socket) {
      return originalConnect.apply(this, args);
    }
    const callback = args.find((argument) => typeof argument === "function");
    return originalConnect.call(this, { ...options, host: "127.0.0.1", port: tlsPort, servername: host }, callback);
  };
}
