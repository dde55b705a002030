#include "server/monitoring/http_server.h"

#include <arpa/inet.h>
#include <strings.h>

#include <fmt/format.h>

#include "common/net/access.h"
#include "common/os/posix.h"
#include "server/monitoring/http_listener.h"
#include "server/monitoring/reports.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;

std::string bearer_of(const HttpRequest& request) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string& value = request.authorization;
  if (strncasecmp(value.c_str(), kScheme.data(), kScheme.size()) != 0) return "";
  return value.substr(std::min(value.find_first_not_of(' ', kScheme.size()), value.size()));
}

/// Whether a Host header is one that no web site can have as its own. A site that points its name
/// at 127.0.0.1 could otherwise have a browser on this host read the reports for it.
bool names_this_host(const std::string& header, const Address& own) {
  if (header.empty()) return true;
  try {
    const bool has_port = header.find(':') != std::string::npos && !header.ends_with(']');
    const std::string host = parse_address(has_port ? header : header + ":80").host;
    in_addr numeric{};
    return host == "localhost" || host == own.host || header.starts_with('[') ||
           inet_pton(AF_INET, host.c_str(), &numeric) == 1;
  } catch (const UsageError&) {
    return false;
  }
}

void set_content(HttpResponse& response, std::string body, const char* type) {
  response.body = std::move(body);
  response.headers["Content-Type"] = type;
}

void answer_in_words(HttpResponse& response, unsigned status, const std::string& text) {
  response.status = status;
  set_content(response, text + "\n", "text/plain; charset=utf-8");
}

void answer_with_page(HttpResponse& response) {
  constexpr std::string_view kBlank = "{nonce}";
  const std::string nonce = fmt::format("{:016x}{:016x}", random_id(), random_id());
  std::string page(kPage);
  for (size_t at = 0; (at = page.find(kBlank, at)) != std::string::npos;) {
    page.replace(at, kBlank.size(), nonce);
  }
  response.headers["Content-Security-Policy"] = fmt::format(
      "default-src 'none'; script-src 'nonce-{0}'; style-src "
      "'nonce-{0}'; connect-src 'self'; img-src data:; base-uri "
      "'none'; form-action 'none'; frame-ancestors 'none'; "
      "require-trusted-types-for 'script'",
      nonce);
  set_content(response, page, "text/html; charset=utf-8");
}

}  // namespace

class HttpServer::Routes {
 public:
  Routes(HttpServer::Options options, Source source)
      : options_(std::move(options)), source_(std::move(source)), listener_(options_.address) {
    listener_.serve([this](const HttpRequest& request) {
      HttpResponse response{
          .headers = {{"Cache-Control", "no-store"},
                      {"Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'"},
                      {"Cross-Origin-Resource-Policy", "same-origin"},
                      {"Referrer-Policy", "no-referrer"},
                      {"X-Content-Type-Options", "nosniff"}}};
      route(request, response);
      return response;
    });
  }

  const Address& address() const { return listener_.address(); }

 private:
  void route(const HttpRequest& request, HttpResponse& response) const {
    const std::string& path = request.path;
    if (request.method != "GET" && request.method != "HEAD") {
      response.headers["Allow"] = "GET, HEAD";
      return answer_in_words(response, 405, "this server is read-only: use GET or HEAD.");
    }
    if (path == "/") return answer_with_page(response);
    const bool probe = path == "/livez" || path == "/readyz";
    if (!probe && path != "/status" && path != "/metrics" && path != "/timeline") {
      return answer_in_words(response, 404,
                             "the routes are /, /livez, /readyz, /metrics, /status and /timeline.");
    }
    if (!probe && !admit(request, response)) return;

    const std::optional<ServerStatus> status = source_(path == "/timeline");
    if (!status) return answer_in_words(response, 503, "the server's main loop does not answer.");
    if (path == "/readyz" && status->stopping) {
      return answer_in_words(response, 503, "the server is saving its jobs in order to stop.");
    }
    if (probe) return answer_in_words(response, 200, "ok");
    if (path == "/metrics") {
      return set_content(response, metrics_text(*status),
                         "text/plain; version=0.0.4; charset=utf-8");
    }
    set_content(response, (path == "/status" ? status_json : timeline_json)(*status) + "\n",
                "application/json");
  }

  /// Whether the request may read the reports. If not, the response says why.
  bool admit(const HttpRequest& request, HttpResponse& response) const {
    if (options_.token) {
      const std::string offered = bearer_of(request);
      if (same_secret(offered, *options_.token)) return true;
      response.headers["WWW-Authenticate"] = R"(Bearer realm="shardstep")";
      answer_in_words(response, 401,
                      fmt::format("{}. Send `Authorization: Bearer TOKEN` with the server's HTTP "
                                  "token, or with the cluster's token if it has none.",
                                  offered.empty() ? "this needs a token" : "the token is wrong"));
    } else if (options_.locked) {
      answer_in_words(response, 403,
                      "this server is protected by keys, which HTTP cannot use. Start it with "
                      "--http-token-file, or ask with `shardstep status`.");
    } else if (listener_.is_loopback() && !names_this_host(request.host, address())) {
      answer_in_words(response, 403,
                      "a server on loopback with no token answers only to localhost or a numeric "
                      "address. Use one of those, or start it with --http-token-file.");
    } else {
      return true;
    }
    return false;
  }

  const HttpServer::Options options_;
  const Source source_;
  /// Last, so that its threads end first.
  HttpListener listener_;
};

HttpServer::HttpServer(Options options, Source source)
    : routes_(std::make_unique<Routes>(std::move(options), std::move(source))) {}

HttpServer::~HttpServer() = default;

const Address& HttpServer::address() const { return routes_->address(); }

}  // namespace shardstep
