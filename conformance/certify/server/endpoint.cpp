#include "conformance/certify/server/endpoint.hpp"

#include <fmt/core.h>
#include <httplib.h>

#include <atomic>
#include <deque>
#include <thread>

#include "conformance/certify/protocol/log.hpp"
#include "conformance/certify/protocol/stopwatch.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

using namespace std::chrono_literals;

constexpr const char* loopback = "127.0.0.1";
constexpr std::size_t longest_reply = std::size_t{1} << 26;
constexpr int still_loading = 503;
/// A connection breaks a moment before the process that broke it is seen to be gone.
constexpr double dying_seconds = 3;

int free_port() {
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  if (bind(socket.get(), any, size) != 0 || getsockname(socket.get(), any, &size) != 0)
    throw EnvironmentError("no port is free on {}: {}", loopback, std::strerror(errno));
  return ntohs(address.sin_port);
}

CommandLine filled_in(CommandLine command, const Path& model, int port) {
  const std::pair<std::string, std::string> values[] = {{"{port}", std::to_string(port)},
                                                        {"{model}", model}};
  for (std::string& word : command) {
    for (const auto& [name, value] : values) {
      for (auto at = word.find(name); at != word.npos; at = word.find(name, at + value.size()))
        word.replace(at, name.size(), value);
    }
  }
  return command;
}

/// Posts bodies from threads, so that the caller stays free to watch the server.
class Exchange {
 public:
  struct Response {
    httplib::Error error = httplib::Error::Success;
    int status = 0;  ///< zero if the request was not sent
    std::string body;
  };

  Exchange(int port, std::vector<std::string> bodies, Index at_once, bool has_loaded)
      : bodies_(std::move(bodies)),
        responses_(bodies_.size()),
        has_loaded_(has_loaded),
        busy_(at_once) {
    for (Index i = 0; i < at_once; ++i) {
      httplib::Client& client = clients_.emplace_back(loopback, port);
      client.set_connection_timeout(5s);
      client.set_read_timeout(24h * 7);  // the caller keeps the time
      client.set_write_timeout(24h * 7);
      threads_.emplace_back([this, &client] { work(client); });
    }
  }
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    for (is_stopped_ = true; busy_ > 0; std::this_thread::sleep_for(1ms)) {
      for (httplib::Client& client : clients_) client.stop();
    }
  }

  bool has_loaded() const { return has_loaded_; }
  Index answered() const { return answered_; }
  bool is_over() const { return busy_ == 0; }
  /// Once it is over.
  const std::vector<Response>& responses() const { return responses_; }

 private:
  static Response post(httplib::Client& client, const std::string& body) {
    Response response;
    httplib::Request request;
    request.method = "POST";
    request.path = "/v1/completions";
    request.body = body;
    request.set_header("Content-Type", "application/json");
    request.content_receiver = [&](const char* data, std::size_t size, auto... /*progress*/) {
      return response.body.append(data, size).size() <= longest_reply;
    };
    const httplib::Result result = client.send(request);
    response.error = result.error();
    response.status = result ? result->status : -1;
    return response;
  }

  void work(httplib::Client& client) {
    sigset_t all;  // a broken pipe is an error here, and the main thread takes the others
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (std::size_t i = next_++; i < bodies_.size() && !is_stopped_; i = next_++) {
      Response& response = responses_[i] = post(client, bodies_[i]);
      while (!has_loaded_ && !is_stopped_ &&
             (response.error == httplib::Error::Connection || response.status == still_loading)) {
        std::this_thread::sleep_for(50ms);
        response = post(client, bodies_[i]);
      }
      has_loaded_ = true;
      ++answered_;
      if (response.status != 200) is_stopped_ = true;
    }
    --busy_;
  }

  std::vector<std::string> bodies_;
  std::vector<Response> responses_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<Index> answered_ = 0;
  std::atomic<bool> has_loaded_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<Index> busy_;
  std::deque<httplib::Client> clients_;
  std::vector<std::jthread> threads_;
};

ServerAnswer answer_in(const std::vector<Exchange::Response>& responses, Index vocabulary) {
  for (const auto& [error, status, body] : responses) {
    if (status == 0 || status == 200) continue;
    if (body.size() > longest_reply)
      return {{{}, Failure::garbage, "the server's reply is over 64 MB"}};
    if (status < 0) {
      return {{{},
               Failure::crash,
               fmt::format("the connection to the server broke ({})", httplib::to_string(error))}};
    }
    const std::string detail = fmt::format("the server answered with the status {}: {}", status,
                                           printable(body.substr(0, 300)));
    if (status / 100 != 4) return {{{}, Failure::failed, detail}};
    return {{{.status = Reply::Status::unsupported}, std::nullopt, detail}};
  }
  ServerAnswer result;
  try {
    for (const Exchange::Response& response : responses)
      result.completions.push_back(parse_completion(response.body, vocabulary));
  } catch (const InputError& error) {
    return {{{}, Failure::garbage, error.what()}};
  }
  return result;
}

}  // namespace

void require_placeholders(const CommandLine& command) {
  for (const std::string_view name : {"{model}", "{port}"}) {
    const auto has_it = [&](const std::string& word) { return word.find(name) != word.npos; };
    if (std::ranges::any_of(command, has_it)) continue;
    throw InputError("the command has no {}, expected both {{model}} and {{port}} with --server",
                     name);
  }
}

Endpoint::Endpoint(const Driver& driver, Path model, Index vocabulary)
    : driver_(driver),
      model_(std::move(model)),
      vocabulary_(vocabulary),
      port_(free_port()),
      process_(filled_in(driver.command(), model_, port_)) {}

ServerAnswer Endpoint::complete(const std::vector<CompletionRequest>& requests, Index at_once,
                                const Path& log_path) {
  std::vector<std::string> bodies;
  Index longest = 0;
  for (const CompletionRequest& request : requests) {
    bodies.push_back(request_body(request, model_, vocabulary_));
    longest = std::max(longest, std::ssize(request.prompt) + request.max_tokens);
  }
  const double allowed = driver_.limit().for_tokens(longest);
  Log log(log_path);
  const Stopwatch stopwatch;
  const auto death = [&] {
    return fmt::format("the server {} {}", process_.exit()->describe(),
                       has_loaded_ ? "during a request" : "before it answered");
  };
  const auto watch = [&]() -> ServerAnswer {
    const Exchange exchange(port_, bodies, at_once, has_loaded_);
    Stopwatch silence;
    for (Index answered = 0; !exchange.is_over(); log.add(process_.read_output())) {
      const Index before = std::exchange(answered, exchange.answered());
      if (answered > before) silence = {};
      has_loaded_ = exchange.has_loaded();
      if (driver_.is_interrupted())
        return {{{}, Failure::interrupted, "the harness was interrupted"}};
      if (process_.exit()) return {{{}, Failure::crash, death()}};
      if (allowed == 0 || silence.seconds() <= allowed) continue;
      return {{{},
               Failure::timeout,
               fmt::format("the server did not answer on {}:{} within {:g} s", loopback, port_,
                           allowed)}};
    }
    has_loaded_ = true;
    return answer_in(exchange.responses(), vocabulary_);
  };

  ServerAnswer result = watch();
  Answer& answer = result.answer;
  answer.seconds = stopwatch.seconds();
  while (answer.failure == Failure::crash && !process_.exit() &&
         stopwatch.seconds() < answer.seconds + dying_seconds)
    log.add(process_.read_output());
  if (answer.failure == Failure::crash && process_.exit()) answer.detail = death();
  log.add(process_.read_output());
  answer.log = log_path;
  answer.log_tail = log.tail();
  return result;
}

}  // namespace step5::certify
