//! Rows that people put into a spreadsheet, and that are no jobs: units under the header, and totals at the end.

use gpudibs_jobs::placeholders::Point;

/// Words that are a usual setting in a column of numbers.
const SETTINGS: [&str; 6] = ["", "none", "null", "auto", "default", "off"];
/// Beside one of these, a `sum` or a `mean` is a setting too.
const REDUCTIONS: [&str; 6] = ["sum", "mean", "avg", "max", "min", "none"];
const SUMMARIES: [&str; 5] = ["sum", "mean", "average", "avg", "all"];

/// The position of such a row, with why it seems to be one.
pub fn find(rows: &[Point]) -> Option<(usize, &'static str)> {
    let ((first, after), (last, before)) =
        (rows.split_first()?, rows.split_last().filter(|_| rows.len() > 1)?);
    if has_units(first, after) {
        return Some((0, "it has words, such as units, where the other rows have numbers"));
    }
    has_totals(last, before).then_some((rows.len() - 1, "it sums up the rows above it"))
}

fn numbers_in(column: usize, rows: &[Point]) -> Option<Vec<f64>> {
    rows.iter().map(|row| row[column].1.parse().ok()).collect()
}

fn has_units(row: &Point, others: &[Point]) -> bool {
    let over_numbers =
        Vec::from_iter((0..row.len()).filter(|&at| numbers_in(at, others).is_some()).map(|at| &*row[at].1));
    let is_word =
        |cell: &&str| cell.parse::<f64>().is_err() && !SETTINGS.contains(&cell.to_lowercase().as_str());
    let is_unit = |cell: &str| {
        cell == "-" || cell.strip_prefix(['(', '[']).is_some_and(|rest| !rest.contains(char::is_numeric))
    };
    let has_mark = row.iter().any(|(_, cell)| is_unit(cell));
    over_numbers.iter().all(is_word) && over_numbers.len() > usize::from(!has_mark)
}

fn has_totals(row: &Point, others: &[Point]) -> bool {
    let label = row[0].1.trim_end_matches(':').to_lowercase();
    let sums_up = |at: usize| {
        let (own, above) = (row[at].1.parse::<f64>().ok()?, numbers_in(at, others)?);
        let sum: f64 = above.iter().sum();
        // A column that has one value throughout is its own mean.
        Some(
            above.iter().any(|number| *number != own)
                && [sum, sum / above.len() as f64].iter().any(|it| (it - own).abs() <= 1e-6 * own.abs()),
        )
    };
    let is_summary = SUMMARIES.contains(&label.as_str())
        && others.len() > 1
        && !others.iter().any(|other| REDUCTIONS.contains(&other[0].1.to_lowercase().as_str()))
        && (1..row.len()).any(|at| sums_up(at) == Some(true));
    is_summary || (row.len() > 1 && ["total", "totals", "grand total"].contains(&label.as_str()))
}
