namespace step5::dumps {

using Plan = ContributionsByTap;

}  // namespace step5::dumps
