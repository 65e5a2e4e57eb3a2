#include "ref_cpu/text/added_tokens.hpp"

namespace step5::text {

AddedTokens::AddedTokens(const std::vector<AddedToken>& tokens) {
  for (const AddedToken& token : tokens) (token.normalized ? normalized_ : verbatim_).insert(token);
}

std::vector<Segment> AddedTokens::cut(std::string_view text) const {
  std::vector<Segment> coarse;
  verbatim_.cut(text, coarse);
  std::vector<Segment> segments;
  for (const Segment& segment : coarse) {
    if (segment.added) {
      segments.push_back(segment);
    } else {
      normalized_.cut(segment.text, segments);
    }
  }
  return segments;
}

void AddedTokens::Trie::insert(const AddedToken& token) {
  std::size_t node = 0;
  for (const char byte : token.content) {
    node = nodes_[node].children.try_emplace(byte, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node].id = token.id;
  starts_a_token_[static_cast<unsigned char>(token.content.front())] = true;
}

Segment AddedTokens::Trie::longest_prefix(std::string_view text) const {
  Segment longest;
  const Node* node = &nodes_.front();
  for (std::size_t size = 1; size <= text.size(); ++size) {
    const auto child = node->children.find(text[size - 1]);
    if (child == node->children.end()) break;
    node = &nodes_[child->second];
    if (node->id) longest = {text.substr(0, size), node->id};
  }
  return longest;
}

void AddedTokens::Trie::cut(std::string_view text, std::vector<Segment>& segments) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (!starts_a_token_[static_cast<unsigned char>(text[at])]) continue;
    const Segment token = longest_prefix(text.substr(at));
    if (!token.added) continue;
    if (at > done) segments.push_back({text.substr(done, at - done)});
    segments.push_back(token);
    done = at + token.text.size();
    at = done - 1;
  }
  if (done < text.size()) segments.push_back({text.substr(done)});
}

}  // namespace step5::text
