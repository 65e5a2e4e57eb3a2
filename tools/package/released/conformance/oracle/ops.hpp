namespace step5::oracle {

using Lookup = ops::Embed;
using Norm = ops::Norm;
using Product = ops::Linear;
using Experts = ops::ExpertLinear;
using Summary = ops::Summarize;
using Scores = ops::RegionScores;
using Regions = ops::SelectRegions;
using Attention = ops::Attention;
using Gate = ops::HeadGate;
using Addition = ops::Add;
using Glu = ops::SwiGlu;
using Routing = ops::TopExperts;
using Shares = ops::RouterWeights;
using Mix = ops::RoutedSum;

}  // namespace step5::oracle
