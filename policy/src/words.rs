//! Sizes and counts, as every message has them.

/// `45 GB`, or `1.5 GB` where the fraction matters.
pub fn gigabytes(mb: u64) -> String {
    let gb = mb as f64 / 1024.0;
    let decimals = usize::from(gb < 10.0 && !mb.is_multiple_of(1024));
    format!("{gb:.decimals$} GB")
}

/// `1 GPU`, `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As [`gigabytes`], but `500 MB` below one of those.
pub fn memory_size(mb: u64) -> String {
    if mb < 1024 { format!("{mb} MB") } else { gigabytes(mb) }
}
