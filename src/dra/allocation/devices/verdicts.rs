//! Remembers what each selector has said about each device, so that it runs only once on it.

use roaring::RoaringBitmap;

use super::inventory::Inventory;
use crate::base::error::Invalid;
use crate::dra::allocation::cache::Cache;
use crate::dra::allocation::selector::{Selector, Subject};

/// By expression.
#[derive(Default)]
pub struct Verdicts(Cache<String, Known>);

/// A device on which the selector fails is in neither set.
struct Known {
    selector: Result<Selector, Invalid>,
    selected: RoaringBitmap,
    rejected: RoaringBitmap,
}

impl Verdicts {
    /// The text of an error completes a sentence that begins with "the selector".
    pub fn compile(&mut self, expression: &str) -> Result<(), Invalid> {
        self.known(expression).selector.as_ref().map(drop).map_err(Invalid::clone)
    }

    /// The devices that the selector is known to reject.
    pub fn rejected(&mut self, expression: &str) -> &RoaringBitmap {
        &self.known(expression).rejected
    }

    pub fn selects(&mut self, expression: &str, number: u32, inventory: &Inventory) -> Result<bool, Invalid> {
        let Known { selector, selected, rejected } = self.known(expression);
        if selected.contains(number) || rejected.contains(number) {
            return Ok(selected.contains(number));
        }
        let selector = selector.as_ref().map_err(Invalid::clone)?;
        let device = &inventory.entry(number).device;
        let verdict = selector.matches(Subject::Device(&device.id, &device.published()))?;
        if verdict { selected } else { rejected }.insert(number);
        Ok(verdict)
    }

    /// Whether the name of the driver is enough for the selector to reject a device.
    pub fn rejects_driver(&mut self, expression: &str, driver: &str) -> bool {
        let selector = &self.known(expression).selector;
        selector.as_ref().is_ok_and(|selector| selector.matches(Subject::AnyOf(driver)) == Ok(false))
    }

    /// Carries the verdicts over to a new inventory. `numbers` is the result of [`Inventory::numbers_in`].
    pub fn renumber(&mut self, numbers: &[Option<u32>]) {
        for known in self.0.values_mut() {
            for devices in [&mut known.selected, &mut known.rejected] {
                *devices = devices.iter().filter_map(|old| numbers[old as usize]).collect();
            }
        }
    }

    fn known(&mut self, expression: &str) -> &mut Known {
        self.0.get_or_make(expression, || Known {
            selector: Selector::compile(expression),
            selected: RoaringBitmap::new(),
            rejected: RoaringBitmap::new(),
        })
    }
}
