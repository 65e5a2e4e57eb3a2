namespace step5 {

inline bool looks_back(const oracle::Recipe& recipe, Index input) {
  using namespace oracle;
  if (std::holds_alternative<ops::Attention>(recipe.op)) return input == 1 || input == 2;
  if (std::holds_alternative<ops::RegionScores>(recipe.op)) return input == 2;
  return std::holds_alternative<ops::Summarize>(recipe.op);
}

}  // namespace step5
