//! What must hold of each parser.
