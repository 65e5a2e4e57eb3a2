// Whether a tap's rows are those of a port as supposed: by their size, parts and directions.
#pragma once

#include "conformance/noise/directions.hpp"
#include "conformance/noise/parts.hpp"

namespace step5::noise {

struct Assessment {
  std::vector<RowMeasure> rows;  ///< in order
  Positions oversized;           ///< or of the wrong type
  Positions flipped;             ///< the rows with flips, if there are too many of those
  std::vector<PartFactor> parts;
  std::vector<PartFactor> scaled_parts;  ///< those whose factor is not 1; clearest first
  Directions directions;                 ///< tested only if no row is oversized
  double precision_factor = 0;           ///< the largest that rounding explains

  /// Empty for a pass.
  Positions failing() const;
  const RowMeasure& at(Index position) const;
  Tally total(const Positions& positions) const;
  double median_error(const Positions& positions) const;
};

struct Scope {
  bool tests_directions = true;
  bool takes_second_look = true;
  /// Milder faults, to be ruled out as well if they would have shown.
  std::vector<const Fault*> imprecisions;
};

/// The rows in which faults are tried: all of a short trace; of a long one, half of them spread
/// over it and half from its end.
Positions witness_rows(const Positions& rows);

/// `rows` must be usable.
Assessment assess(const Gap& gap, const Supposition& supposed, const Positions& rows,
                  const Scope& scope = {});

}  // namespace step5::noise
