namespace step5::port {

using Meddler = NodeOverride;

}  // namespace step5::port
