//! Links the shared library so that the loader takes it for NVML.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1");
    // Statics hold an open file, which every `dlclose` would leak if it unloaded the library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // As in the real driver, `cuGetProcAddress` gives the library's own functions even if another library overrides them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
