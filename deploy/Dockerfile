# One image for the controller, the plugin and the MPS supervisor. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t tessera:0.2.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p tessera-controller -p tessera-kubelet-plugin \
 && deploy/image-root.sh /image target/release/tessera-controller target/release/tessera-kubelet-plugin \
 && deploy/container-files.sh \
 && install -Dt /image/usr/lib/tessera target/container/libtessera_shim.so target/container/tessera-ldconfig

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
USER 65532:65532
