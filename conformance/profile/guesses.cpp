#include "conformance/profile/guesses.hpp"

namespace step5 {
namespace {

using namespace oracle;

std::vector<Coding> block_codings() {
  std::vector<Coding> codings;
  for (const Index block : {Index{32}, Index{64}, Index{128}, Index{256}, whole_row}) {
    codings.push_back({int8, block});
  }
  codings.push_back({int8, 32, f16});
  codings.push_back({int8, 32, f16, true});
  codings.push_back(fp8_blocks);
  codings.push_back({e4m3, whole_row});
  codings.push_back({e2m1, 16, e4m3, true});
  codings.push_back(nvfp4_blocks);
  codings.insert(codings.end(), {fp8_e8m0_blocks, mxfp8_blocks, mxfp4_blocks});
  return codings;
}

class Guesser {
 public:
  Guesser(const Profile& profile, const std::set<Tap>& suspects, const std::set<Tap>& settled)
      : profile_(profile), suspects_(suspects), settled_(settled) {}

  std::vector<Profile> guess() {
    for (const Format format : {f32, f16}) {
      if (profile_.activations == bf16) another().activations = format;
    }
    for (const Format format : {f32, bf16, f16}) {
      if (involves({Tap::summaries, Tap::region_scores})) another().indexer = format;
    }
    if (involves({Tap::q_rope, Tap::k_rope, Tap::index_q, Tap::index_k}))
      another().iterates_rope = true;
    if (involves({Tap::regions})) another().has_free_ties = true;
    guess_accepted();
    guess_product_inputs();
    if (involves({Tap::attn_heads, Tap::k_rope, Tap::v_proj})) guess_cache();
    for (const Format format : {f32, bf16, f16}) {
      // The last suspect is the tap itself.
      const Tap tap = in_model_order(suspects_).back();
      if (is_float(type_of(tap))) another().tap_types[tap] = format;
    }
    return std::move(guesses_);
  }

 private:
  Profile& another() { return guesses_.emplace_back(profile_); }

  bool involves(const std::vector<Tap>& taps) const {
    return std::ranges::any_of(taps, [&](Tap tap) { return suspects_.contains(tap); });
  }

  void guess_accepted() {
    for (const Fault& fault : catalogue()) {
      const bool has_own_key =
          fault.id.starts_with("activations-") || fault.id.starts_with("cache-");
      if (fault.verdict == Verdict::wrong || has_own_key ||
          std::ranges::count(profile_.accepted, &fault, &Accepted::fault) > 0) {
        continue;
      }
      for (const Variant& form : fault.variants) {
        if (involves(form.taps)) another().accepted.push_back({&fault, &form});
      }
    }
  }

  /// What one product does, those not yet seen probably do too.
  void guess_product_inputs() {
    std::vector<std::vector<Tap>> scopes;
    for (const ProductGroup& group : product_groups()) {
      std::vector<Tap> open = group.taps;
      std::erase_if(open, [&](Tap tap) { return settled_.contains(tap); });
      if (involves(open)) scopes.push_back(open);
    }
    // Past the first discovery, a product that differs is an exception, not a new rule.
    if (!profile_.product_inputs.empty() && scopes.size() > 1) scopes.erase(scopes.begin());

    std::vector<Coding> codings{{}, {f16}, {bf16}};
    std::ranges::copy(block_codings(), std::back_inserter(codings));
    for (const std::vector<Tap>& scope : scopes) {
      Profile& specified = another();
      for (const Tap tap : scope) specified.product_inputs.erase(tap);
      for (const Coding& coding : codings) {
        Profile& coded = another();
        for (const Tap tap : scope) coded.product_inputs[tap] = coding;
      }
    }
  }

  void guess_cache() {
    std::vector<Coding> codings{{f16}, {bf16}, {e4m3}, {e5m2}};
    std::ranges::copy(block_codings(), std::back_inserter(codings));
    std::ranges::copy(four_bit_codings(), std::back_inserter(codings));
    for (const Coding& coding : codings) {
      another().keys = coding;
      guesses_.back().values = coding;
    }
    // ggml multiplies quantised keys by queries in Q8_0.
    for (const Coding& coding : {q8_0_blocks, q5_0_blocks, q5_1_blocks, q4_0_blocks, q4_1_blocks}) {
      for (const Index size : {Index{0}, ggml_hadamard}) {
        Profile& ggml = another();
        ggml.keys = ggml.values = coding.rotated(size);
        ggml.queries = q8_0_blocks.rotated(size);
      }
    }
    for (const Coding& coding : codings) {
      for (Coding Profile::*operand : {&Profile::keys, &Profile::values, &Profile::queries}) {
        another().*operand = coding;
      }
    }
  }

  const Profile& profile_;
  const std::set<Tap>& suspects_;
  const std::set<Tap>& settled_;
  std::vector<Profile> guesses_;
};

}  // namespace

std::vector<Profile> guesses_by_weights(const Profile& profile, const std::string& format) {
  std::vector<Coding> codings{{}, {f16}, {bf16}, q8_0_blocks};
  std::ranges::copy(block_codings(), std::back_inserter(codings));
  for (const StoredScale stored : {StoredScale::largest, StoredScale::own}) {
    if (format != "NVFP4") break;
    Coding& coding = *codings.insert(codings.begin(), nvfp4_blocks);
    coding.global_scale = 1.0F;
    coding.stored_scale = stored;
  }
  std::vector<Profile> guesses;
  for (const Coding& coding : codings)
    guesses.emplace_back(profile).inputs_by_weights[format] = coding;
  return guesses;
}

std::vector<Profile> profile_guesses(const Profile& profile, const std::set<Tap>& suspects,
                                     const std::set<Tap>& settled) {
  return Guesser(profile, suspects, settled).guess();
}

}  // namespace step5
