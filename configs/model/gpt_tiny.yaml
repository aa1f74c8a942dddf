# The schema's defaults: small enough for a CPU, with heads for 1, 2, 3 or 6 tensor ranks.
init_std: 0.06  # 0.02 suits a width of 768
