namespace step5::oracle {

using Upset = Inversion;

}  // namespace step5::oracle
