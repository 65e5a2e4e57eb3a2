// The kernels behind indexer.hpp. Those that suit a shape give the same bits as the general ones.
#pragma once

#include "ref_cuda/kernels/indexer/indexer.hpp"

namespace step5::cuda::kernels {

template <class Score>
struct Lists {
  Score* data;
  Index pitch;  ///< scores from one list to the next

  STEP5_HOST_DEVICE Score* operator[](Index list) const { return data + list * pitch; }
};

void general_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y);

bool hopper_scores_fit(const Queue& queue, const Heads& heads);
void hopper_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y);

struct Selection : Ranking {
  Lists<const float> scores;
};

void general_selection(const Queue& queue, const Selection& selection, int* y);

bool register_selection_fits(const Selection& selection);
void register_selection(const Queue& queue, const Selection& selection, int* y);

}  // namespace step5::cuda::kernels
