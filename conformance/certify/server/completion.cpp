#include "conformance/certify/server/completion.hpp"

#include <charconv>
#include <cmath>

#include "fixtures/probes.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5::certify {
namespace {

constexpr const char* reply_name = "the server's reply";

std::optional<Token> id_in(std::string_view text, Index vocabulary) {
  if (!text.starts_with(probe_token_prefix)) return std::nullopt;
  text.remove_prefix(probe_token_prefix.size());
  Token id = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), id);
  if (error != std::errc() || end != text.end() || id < 0 || id >= vocabulary) return std::nullopt;
  return id;
}

/// A server writes null for NaN and for the logarithm of zero. Either fails the row.
float log_probability(const Json& value) { return value.is_number() ? value.get<float>() : NAN; }

std::vector<float> whole_distribution(const std::map<Token, float>& given, Index vocabulary) {
  if (std::ssize(given) < vocabulary) {
    throw InputError(
        "{} has {} log-probabilities for a token, expected all {}; raise the server's limit, such "
        "as vLLM's --max-logprobs",
        reply_name, given.size(), vocabulary);
  }
  std::vector<float> values;
  values.reserve(vocabulary);
  for (const auto& [id, value] : given) values.push_back(value);
  return values;
}

/// llama-server's: `content` lists the tokens, each with a list of alternatives.
Prediction read_listed(const JsonField& token, Index vocabulary) {
  const auto id_of = [&](const JsonField& entry) -> std::optional<Token> {
    if (entry.has("id")) return static_cast<Token>(entry["id"].integer(0, vocabulary - 1));
    return entry.has("token") ? id_in(entry["token"].string(), vocabulary) : std::nullopt;
  };
  std::map<Token, float> given;
  const JsonField list = token["top_logprobs"];
  for (Index i = 0; i < list.list_size(); ++i) {
    const std::optional<Token> id = id_of(list[i]);
    if (!id) list[i].fail("a token's id");
    given[*id] = log_probability(list[i].object().value("logprob", Json()));
  }
  return {whole_distribution(given, vocabulary), id_of(token)};
}

/// vLLM's and SGLang's: `top_logprobs` has an object for each token, keyed by the alternatives'
/// text.
Prediction read_keyed(const JsonField& logprobs, Index step, Index vocabulary) {
  std::map<Token, float> given;
  for (const auto& [text, value] : logprobs["top_logprobs"][step].object().items()) {
    const std::optional<Token> id = id_in(text, vocabulary);
    if (!id) {
      throw InputError("{} has the token \"{}\", expected one of the probe's, such as {}7",
                       reply_name, printable(text.substr(0, 40)), probe_token_prefix);
    }
    given[*id] = log_probability(value);
  }
  const bool is_named = logprobs.has("tokens") && step < logprobs["tokens"].list_size();
  return {whole_distribution(given, vocabulary),
          is_named ? id_in(logprobs["tokens"][step].string(), vocabulary) : std::nullopt};
}

}  // namespace

std::string request_body(const CompletionRequest& request, const Path& model, Index vocabulary) {
  return OrderedJson{
      {"model", model},   {"prompt", request.prompt}, {"max_tokens", request.max_tokens},
      {"temperature", 0}, {"logprobs", vocabulary},   {"return_tokens_as_token_ids", true}}
      .dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

Completion parse_completion(std::string_view body, Index vocabulary) {
  const Json json = parse_json_object(body, reply_name);
  const JsonField choices = JsonField(json, reply_name)["choices"];
  if (choices.list_size() == 0) choices.fail("a completion");
  const JsonField logprobs = choices[0]["logprobs"];
  const bool is_listed = logprobs.has("content");
  const JsonField steps = logprobs[is_listed ? "content" : "top_logprobs"];
  if (steps.list_size() == 0) steps.fail("the log-probabilities of a token");
  Completion completion;
  for (Index i = 0; i < steps.list_size(); ++i) {
    completion.push_back(is_listed ? read_listed(steps[i], vocabulary)
                                   : read_keyed(logprobs, i, vocabulary));
  }
  return completion;
}

}  // namespace step5::certify
