//! The namespaces of a generated cluster, and the names of its objects.

/// Each namespace, with the value of its label `tier` if it has one.
pub const NAMESPACES: [(&str, Option<&str>); 3] =
    [("research", Some("batch")), ("serving", Some("online")), ("sandbox", None)];

/// A name that no other seed's cluster has, so that nothing stale can be taken for it.
pub fn name(seed: u64, what: &str) -> String {
    format!("s{seed}-{what}")
}
