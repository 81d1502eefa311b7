"""WebShop (Yao et al., 2022): its files, search, pages and reward, and a generated shop."""
