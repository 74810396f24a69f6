//! Cuts listings into pages that each fit in one message.

use banyan_api::message::Page;

/// A page takes no further item once it has about this many bytes.
pub const PAGE_BYTES: usize = 512 << 10;
/// An upper bound on the encoded size of a listed item, not counting its strings of unbounded length.
const ITEM_BYTES: usize = 800;

/// Fills one page from items that each come with their page key, which is the `from` of a page that starts at
/// that item. `long_texts` gives the bytes of an item that [`ITEM_BYTES`] does not cover.
pub fn fill_page<T>(
    mut items: impl Iterator<Item = (u64, T)>,
    long_texts: impl Fn(&T) -> usize,
) -> Page<T> {
    let (mut taken, mut size) = (Vec::new(), 0);
    while size < PAGE_BYTES
        && let Some((_, item)) = items.next()
    {
        size += ITEM_BYTES + long_texts(&item);
        taken.push(item);
    }
    Page {
        items: taken,
        next: items.next().map(|(key, _)| key),
    }
}
