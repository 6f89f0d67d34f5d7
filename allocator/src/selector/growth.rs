//! What the table of functions says about each one's cost, for the bound on a selector's work.

/// How a function's result and work relate to its operands. The work is linear unless a variant says otherwise.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    /// A value of fixed size.
    Scalar,
    /// No larger than one of the operands.
    Same,
    /// An element of the first operand.
    Element,
    /// An element of the first operand, found without reading the others.
    Lookup,
    /// The operand as text, perhaps with escapes.
    Text,
    Concat,
    Replace,
    Split,
    Join,
    Format,
    Flatten,
    /// A list as long as the operand says.
    Range,
    /// A scalar, from comparing every part of one operand with the whole of the other.
    Pairs,
    /// Elements of the first operand, from comparing them with each other.
    Reorder,
    /// Part of the first operand, found by the regular expression in the second.
    Search,
    /// A list of such parts.
    SearchAll,
}
