//! Columns of text. On a terminal the last one is cut to fit.

use anstyle::Style;
use gpudibs_pool::text;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::failure::Result;
use crate::output::{self, FAINT, PLAIN};

const GAP: usize = 2;
/// Below this, a wrapped line says more than a cut one.
/// With less room than this, the last column wraps.
const NARROWEST_LAST: usize = 12;

pub struct Cell {
    pub text: String,
    pub style: Style,
}

pub fn cell(text: impl AsRef<str>) -> Cell {
    styled(PLAIN, text)
}

pub fn styled(style: Style, text: impl AsRef<str>) -> Cell {
    Cell { text: text::printable(text.as_ref()), style }
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Cell>>,
    cuts: bool,
}

impl Table {
    /// A list under a header. Without one, use `default`, which cuts nothing.
    pub fn new(header: &[&str]) -> Table {
        Table { rows: vec![header.iter().map(|title| styled(FAINT, title)).collect()], cuts: true }
    }

    /// A row may be shorter than the others. Its last cell then runs on across the rest.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub fn print(&self) -> Result<()> {
        let terminal = terminal_size::terminal_size_of(std::io::stdout()).filter(|_| self.cuts);
        output::styled(&self.render(terminal.map(|(width, _)| width.0.into())))
    }

    fn render(&self, screen: Option<usize>) -> String {
        let mut widths: Vec<usize> = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(&row[..row.len().saturating_sub(1)]) {
                *width = cell.text.width().max(*width);
            }
        }
        let mut rendered = String::new();
        for row in &self.rows {
            let shown = row.iter().rposition(|cell| !cell.text.is_empty()).unwrap_or(0);
            let mut column = 0;
            for (at, (Cell { text, style }, width)) in row.iter().zip(&widths).enumerate().take(shown + 1) {
                let (text, padding) = if at == shown {
                    (
                        cut(
                            text,
                            screen.map_or(usize::MAX, |screen| {
                                Some(screen.saturating_sub(column))
                                    .filter(|&room| room >= NARROWEST_LAST)
                                    .unwrap_or(screen)
                            }),
                        ),
                        0,
                    )
                } else {
                    (text.clone(), width - text.width() + GAP)
                };
                rendered += &format!("{style}{text}{style:#}{:padding$}", "");
                column += width + GAP;
            }
            rendered.push('\n');
        }
        rendered
    }
}

fn cut(text: &str, room: usize) -> String {
    if text.width() <= room {
        return text.into();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= room
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width_and_the_last_is_cut_to_the_screen() {
        let mut table = Table::default();
        table.row([cell("名前"), cell("a"), cell("x".repeat(50))]);
        table.row([cell("b"), cell("c\x1b"), cell("")]);
        table.row([cell("d"), cell("runs on")]);
        assert_eq!(table.render(Some(40)), format!("名前  a  {}…\nb     c\nd     runs on\n", "x".repeat(30)));
    }
}
