#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "ref_cpu/model/positions.hpp"

namespace step5 {

/// Equally wide rows, each belonging to a position. The positions need not be consecutive.
template <class Element>
class Table {
 public:
  Table() = default;
  /// Filled with zeros.
  Table(Positions positions, Index width)
      : positions_(std::move(positions)), width_(width), values_(positions_.size() * width) {}

  const Positions& positions() const { return positions_; }
  Index position(Index row) const { return positions_[row]; }
  Index size() const { return std::ssize(positions_); }
  Index width() const { return width_; }
  std::span<Element> values() { return values_; }
  std::span<const Element> values() const { return values_; }

  std::span<Element> operator[](Index row) { return values().subspan(row * width_, width_); }
  std::span<const Element> operator[](Index row) const {
    return values().subspan(row * width_, width_);
  }

  bool contains(Index position) const { return std::ranges::binary_search(positions_, position); }
  std::span<Element> at(Index position) { return (*this)[row_of(position)]; }
  std::span<const Element> at(Index position) const { return (*this)[row_of(position)]; }

  Table select(const Positions& wanted) const {
    Table result(wanted, width_);
    for (Index row = 0; row < result.size(); ++row) {
      std::ranges::copy(at(wanted[row]), result[row].begin());
    }
    return result;
  }

  /// Adds rows whose positions all come after the present ones.
  void append(const Table& later) {
    if (positions_.empty()) width_ = later.width_;
    positions_.insert(positions_.end(), later.positions_.begin(), later.positions_.end());
    values_.insert(values_.end(), later.values_.begin(), later.values_.end());
  }

  /// Adds rows at positions that are not there yet.
  void merge(const Table& other) {
    if (other.size() == 0) return;
    if (size() == 0 || other.position(0) > positions_.back()) return append(other);
    const Positions all = united(positions_, other.positions_);
    Table merged(all, width_);
    for (const Index position : all) {
      std::ranges::copy((contains(position) ? std::as_const(*this) : other).at(position),
                        merged.at(position).begin());
    }
    *this = std::move(merged);
  }

  void drop_before(Index position) {
    const Index rows = std::ranges::lower_bound(positions_, position) - positions_.begin();
    positions_.erase(positions_.begin(), positions_.begin() + rows);
    values_.erase(values_.begin(), values_.begin() + rows * width_);
  }

  void drop_from(Index position) {
    positions_.erase(std::ranges::lower_bound(positions_, position), positions_.end());
    values_.resize(size() * width_);
  }

 private:
  Index row_of(Index position) const {
    const Index if_consecutive = positions_.empty() ? -1 : position - positions_.front();
    if (if_consecutive >= 0 && if_consecutive < size() && positions_[if_consecutive] == position) {
      return if_consecutive;
    }
    const auto found = std::ranges::lower_bound(positions_, position);
    if (found == positions_.end() || *found != position) throw std::out_of_range("no such row");
    return found - positions_.begin();
  }

  Positions positions_;
  Index width_ = 0;
  std::vector<Element> values_;
};

/// What ops take and return. Floats hold BF16 and E4M3 values exactly, and so they do the ids of
/// tokens, experts and regions, which the config keeps below 2^24.
using Rows = Table<float>;

/// Part `index` of a row made of equal parts: a head, a group or a slot.
template <class Element>
std::span<Element> part(std::span<Element> row, Index index, Index width) {
  return row.subspan(index * width, width);
}

}  // namespace step5
