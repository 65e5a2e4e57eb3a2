// A case while it is being made. All its randomness comes from the seed and the case's id.
#pragma once

#include "conformance/vectors/vectors.hpp"
#include "fixtures/synthetic.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5::vectors {

class Draft {
 public:
  Draft(Case start, const Config& shapes, Seed seed, bool small);

  const Config& config;
  const bool is_small;

  /// Adds an input with a bell curve of values. Changes to its rows are rounded by finish().
  Rows& draw(const std::string& name, DType type, const Shape& shape, double deviation = 1,
             double mean = 0);
  /// The same for an input that is too large to keep as floats, and is not changed.
  void draw_fixed(const std::string& name, DType type, const Shape& shape, double deviation,
                  double mean = 0);
  /// Adds a U8 input in which every byte is as likely.
  void draw_bytes(const std::string& name, const Shape& shape);
  /// An input that draw() has added.
  Rows& operator[](const std::string& name) { return open_.at(name); }

  void list(const std::string& name, const Shape& shape, const std::vector<Index>& ids);
  /// Adds `positions`, sorted and without repeats or negative ones, and returns it.
  Positions positions(Positions wanted);
  /// Makes an input the given rows of a larger one.
  void scatter(const std::string& name, const std::vector<Index>& rows, Index extent);
  void set(const std::string& setting, double value) { case_.settings[setting] = value; }

  Index below(Index end);
  std::vector<Index> shuffled(std::vector<Index> items);
  /// `count` of the items, or all if there are fewer, ascending.
  Positions some_of(const std::vector<Index>& items, Index count);

  /// The first layer of that kind, or else the first layer.
  const LayerConfig& layer(bool full_attention) const;

  Case finish();

 private:
  Matrix matrix(const std::string& name, DType type, const Shape& shape, double deviation,
                double mean) const;

  Case case_;
  Seed seed_;
  std::map<std::string, Rows> open_;
  std::uint64_t key_;
  Index draws_ = 0;
};

/// Multiplies each row by the next of `factors`, starting over when they run out.
void scale_rows(Rows& rows, const std::vector<float>& factors);

/// Replaces each value by the next of `values`, each `repeats` times.
void cycle(std::span<float> out, const std::vector<float>& values, Index repeats = 1);

}  // namespace step5::vectors
